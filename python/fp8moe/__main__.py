from fp8moe.cli import main

raise SystemExit(main())
