"""The `pdsl` process."""

import gc


def run() -> None:
    # A small solve is mostly imports, whose objects all live on: searching them for garbage is wasted time.
    gc.set_threshold(5000, 20, 100)
    from pdsl.cli.app import main

    try:
        main()
    finally:
        gc.freeze()


if __name__ == "__main__":
    run()
