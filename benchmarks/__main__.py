"""The command line: choose workloads, run their suites, print tables and write JSON."""

import argparse
import importlib
import importlib.util
import os
import signal
import sys
import time
import traceback
from pathlib import Path

from .isolation import is_isolated, isolate
from .results import Options, Result

ROOT = Path(__file__).resolve().parent.parent
SUITES = (
    "peers",
    "compiled",
    "compiled_cases",
    "recording",
    "compilers",
    "vectorize",
    "calls",
    "uneven",
    "breakeven",
    "jobs",
    "cluster",
    "scale",
    "memory",
    "growth",
    "micro_batches",
    "audit",
    "perturbed",
)
OPTIONAL = {"joblib": "joblib", "ray": "ray", "dask": "distributed"}
THREAD_LIMITS = ("OMP_NUM_THREADS", "MKL_NUM_THREADS", "OPENBLAS_NUM_THREADS", "NUMBA_NUM_THREADS")


def prepare_environment() -> None:
    """Give every process one compute thread, loopback, and the same modules. Precedes torch."""
    os.environ.update(dict.fromkeys(THREAD_LIMITS, "1"))
    os.environ.update(GLOO_SOCKET_IFNAME="lo", TP_SOCKET_IFNAME="lo")
    folders = [str(ROOT), str(ROOT / "examples")]
    sys.path += folders
    inherited = filter(None, os.environ.get("PYTHONPATH", "").split(os.pathsep))
    os.environ["PYTHONPATH"] = os.pathsep.join(dict.fromkeys([*inherited, *folders]))


def parse(suites: dict[str, tuple[str, ...]], contenders: list[str]) -> argparse.Namespace:
    parser = argparse.ArgumentParser(
        prog="python -m benchmarks",
        description="Time lossfleet beside its peers, and compare the results with its targets.",
        epilog="\n".join(f"{suite}: {' '.join(names)}" for suite, names in suites.items()),
        formatter_class=argparse.RawDescriptionHelpFormatter,
    )
    add = parser.add_argument
    add("names", nargs="*", metavar="NAME", help="a suite or a workload, listed below; default all")
    add("--quick", action="store_true", help="tiny sizes: shows that it runs, measures nothing")
    add("--contenders", type=lambda text: text.split(","), help=f"of {','.join(contenders)}")
    add("--workers", type=int, default=2, metavar="N", help="for every contender; default 2")
    add("--rounds", type=int, metavar="N", help="turns for each contender; more give less noise")
    add("--json", type=Path, default=Path("out/benchmarks.json"), metavar="PATH")
    args = parser.parse_args()
    known = {*suites, *(name for names in suites.values() for name in names)}
    if unknown := set(args.names) - known:
        parser.error(f"no suite or workload is called {', '.join(sorted(unknown))}; see --help")
    if unknown := set(args.contenders or ()) - set(contenders):
        parser.error(f"no contender is called {', '.join(sorted(unknown))}; see --help")
    if args.workers < 1 or (args.rounds is not None and args.rounds < 1):
        parser.error("--workers and --rounds must be at least 1")
    return args


def available(contender: str) -> bool:
    if contender in OPTIONAL and not importlib.util.find_spec(OPTIONAL[contender]):
        reason = "it is not installed; the extra 'bench' has it"
    elif contender in ("ray", "dask") and not is_isolated():
        reason = "it runs only in a network namespace, and `unshare` could not make one here"
    else:
        return True
    print(f"Leaving out {contender}: {reason}.", file=sys.stderr)
    return False


def main() -> int:
    prepare_environment()
    isolate()
    # Unwind on these too, or the contenders that are paused would stay so for good.
    for number in (signal.SIGTERM, signal.SIGHUP):
        signal.signal(number, signal.default_int_handler)

    from . import race, report

    modules = {suite: importlib.import_module(f".{suite}", __package__) for suite in SUITES}
    args = parse({suite: module.NAMES for suite, module in modules.items()}, list(race.CONTENDERS))
    contenders = tuple(filter(available, args.contenders or race.CONTENDERS))
    options = Options(args.workers, contenders, args.quick, args.rounds)
    if options.quick:
        os.environ["NUMBA_DISABLE_JIT"] = "1"  # every process would spend seconds compiling
        print("A quick run has tiny sizes: its figures and verdicts mean nothing.\n")

    wanted, began, failed = set(args.names or SUITES), time.monotonic(), False
    results: dict[str, list[Result]] = {}
    for suite, module in modules.items():
        if not (names := [name for name in module.NAMES if wanted & {suite, name}]):
            continue
        try:
            for result in module.run(names, options):
                print(f"[{time.monotonic() - began:4.0f} s] {result.name}", file=sys.stderr)
                results.setdefault(suite, []).append(result)
                report.write_json(args.json, options, results)
        except Exception:
            traceback.print_exc()
            failed = True
        if suite in results:
            print(report.markdown(suite, results[suite]), flush=True)
    return int(failed)


if __name__ == "__main__":
    sys.exit(main())
