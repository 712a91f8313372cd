"""Print modelled times beside published device measurements; fail if a limit is broken."""

import argparse
import sys

from validation.timing.check import TABLE_HEAD, constants_table, failures, model, summary
from validation.timing.rows import ROWS


def main(argv: list[str] | None = None) -> int:
    parser = argparse.ArgumentParser(prog="python -m validation.timing", description=__doc__)
    parser.add_argument("rows", nargs="*", metavar="ROW", help="such as 4 or 12c; default: all")
    parser.add_argument("--quick", action="store_true", help="extrapolate the long rows")
    parser.add_argument("--constants", action="store_true", help="print the constants instead")
    args = parser.parse_args(argv)
    if args.constants:
        print(constants_table())
        return 0
    names = {row.name: {row.name, row.number} for row in ROWS}
    if unknown := set(args.rows).difference(*names.values()):
        parser.error(f"no row {', '.join(sorted(unknown))}; the rows are {', '.join(names)}")

    print(TABLE_HEAD)
    results = []
    for row in ROWS:
        if not args.rows or names[row.name] & set(args.rows):
            results.append(model(row, quick=args.quick))
            print(results[-1], flush=True)
    print("", *summary(results), sep="\n")
    broken = failures(results)
    for message in broken:
        print(f"FAILED: {message}", file=sys.stderr)
    return 1 if broken else 0


if __name__ == "__main__":
    sys.exit(main())
