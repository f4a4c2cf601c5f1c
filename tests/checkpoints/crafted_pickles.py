"""Put into a pickle what another machine, or an attacker, would."""

import pickle


class Call:
    def __init__(self, function, *args):
        self.reduced = function, args

    def __reduce__(self):
        return self.reduced


def with_extra(data, value):
    """A pickled dict with one more item, added without opening it. `value` is pickled too."""
    item = b"X\x05\x00\x00\x00extra" + value.removeprefix(b"\x80\x02")[:-1]
    return data[:-1] + item + pickle.SETITEM + pickle.STOP
