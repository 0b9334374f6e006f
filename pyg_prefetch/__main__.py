"""`python -m pyg_prefetch`: checks and times the library on this machine's hardware."""

from ._selftest import main

if __name__ == "__main__":
    raise SystemExit(main())
