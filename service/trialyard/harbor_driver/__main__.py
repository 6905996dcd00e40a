"""python -m harbor_driver order | calls [follow] | interrupt | describe IMPORT_PATH | install ORDER_FILE."""

import gc
import json
import sys
from pathlib import Path


def main(arguments: list[str]) -> int:
    """Each command imports only what it needs, because the small ones run beside every agent."""
    match arguments:
        case ["calls", *follow]:
            from .calls import print_calls

            print_calls(follow=bool(follow))
        case ["order"]:
            from .client import give_order

            return give_order()
        case ["interrupt"]:
            from .client import interrupt

            interrupt()
        case ["serve", descriptor]:
            # Importing LiteLLM makes many objects that all live on, and frequent collections would only slow it down.
            gc.set_threshold(50_000)
            from .server import serve

            serve(int(descriptor))
        case ["describe", import_path]:
            from .building import describe

            describe(import_path)
        case ["install", path]:
            from .building import install

            install(json.loads(Path(path).read_bytes()))
        case _:
            raise ValueError(arguments)
    return 0


if __name__ == "__main__":
    sys.exit(main(sys.argv[1:]))
