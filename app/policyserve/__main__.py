from policyserve.cli.main import main

raise SystemExit(main())
