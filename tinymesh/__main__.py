"""The entry point of `python -m tinymesh`."""

from tinymesh.cli import main

raise SystemExit(main())
