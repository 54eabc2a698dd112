from tracelang.cli.main import main

raise SystemExit(main())
