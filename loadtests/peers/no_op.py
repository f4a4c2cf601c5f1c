"""`python -m peers.no_op PORT` runs a Serve application that does nothing, with our Ray flags."""

import signal
import sys
import tempfile
from pathlib import Path

from policyserve.serving.launcher.modes import set_local_flags

if __name__ == "__main__":
    with tempfile.TemporaryDirectory(dir="/tmp") as scratch:
        set_local_flags(Path(scratch))
        import ray
        from ray import serve

        @serve.deployment
        async def no_op(request: object) -> dict[str, str]:
            return {}

        ray.init(address="local", include_dashboard=False, log_to_driver=False)
        serve.start(http_options={"host": "127.0.0.1", "port": int(sys.argv[1])})
        serve.run(no_op.bind())
        signal.pause()
