"""Checks the list of operations whose rule a group may use, or writes it anew."""

import argparse
import itertools
import multiprocessing
import os
import signal
import sys
import warnings
from collections import defaultdict
from concurrent.futures import ProcessPoolExecutor
from concurrent.futures.process import BrokenProcessPool
from pathlib import Path
from typing import NamedTuple

import torch

from lossfleet.loss_workers.evaluate.vectorize import checked_rules, run_together

from . import calls, trials

LIST = Path(checked_rules.__file__).with_suffix(".txt")
HEADER = """\
# The operations whose vmap rule has given the loop's values, errors and gradients in a sweep, on
# torch {version}. After a name come the traits of the calls for which it has not.
# `make sweep` checks this file, and `make sweep SWEEP=--write` writes it.
"""
MOST_SECONDS = 8  # of CPU time for one operator; a bad input may make one run for ever
SOURCES = calls.sources()


class Finding(NamedTuple):
    """One trial of an operation."""

    operation: str
    traits: frozenset
    fault: str


def findings_of(source, most_calls):
    signal.setitimer(signal.ITIMER_PROF, MOST_SECONDS)
    torch.manual_seed(0)
    found = []
    for call in list(itertools.islice(SOURCES[source](), most_calls)):
        name = checked_rules.full_name_of(call.func)
        for trial in trials.trials(call):
            tests = checked_rules.TRAITS.items()
            traits = frozenset(key for key, has in tests if has(trial.tensors, trial.kwargs))
            tried = call._replace(kwargs=trial.kwargs)
            found.append(Finding(name, traits, trial.fault and f"{trial.fault} in {tried}"))
    return found


def findings_of_a_crash(source):
    names = {checked_rules.full_name_of(call.func) for call in SOURCES[source]()}
    return [Finding(name, frozenset(), f"a crash or a hang in {source}") for name in names]


def fork():
    def silence():
        os.dup2(os.open(os.devnull, os.O_WRONLY), 1)  # LAPACK prints a line for each NaN.

    return ProcessPoolExecutor(1, multiprocessing.get_context("fork"), silence)


def sweep(sources, most_calls):
    """Yields the findings. They are made in a child, since a bad input may crash torch."""

    child = fork()
    for source in sources:
        try:
            yield from child.submit(findings_of, source, most_calls).result()
        except BrokenProcessPool:
            child = fork()
            yield from child.submit(findings_of_a_crash, source).result()
    child.shutdown()


def unfit_traits(findings):
    """The traits that cover an operation's faults, the rarest first; None if it has not passed."""
    faults = {each.traits for each in findings if each.fault}
    traits = list(checked_rules.TRAITS)
    for trait in reversed(checked_rules.TRAITS):
        if all(each.intersection(traits) - {trait} for each in faults):
            traits.remove(trait)
    left = [each for each in findings if each.traits.isdisjoint(traits)]
    return traits if left and not any(each.fault for each in left) else None


def write(findings):
    by_operation = defaultdict(list)
    for finding in findings:
        by_operation[finding.operation].append(finding)
    verdicts = {name: unfit_traits(each) for name, each in sorted(by_operation.items())}
    lines = [" ".join([name, *traits]) for name, traits in verdicts.items() if traits is not None]
    header = HEADER.format(version=torch.__version__.partition("+")[0])
    LIST.write_text(header + "\n".join(lines) + "\n")
    print(f"{len(lines)} of {len(verdicts)} operations passed, in {len(findings)} trials.")


def check(findings, is_whole):
    """Returns what is wrong with the list."""
    listed = checked_rules.listed()
    covered = [
        each
        for each in findings
        if each.operation in listed and each.traits.isdisjoint(listed[each.operation])
    ]
    problems = {each.operation: each.fault for each in covered if each.fault}
    tried = {each.operation for each in covered}
    if is_whole:
        problems |= dict.fromkeys(listed.keys() - tried, "no trial used its rule")
    caught = sum(bool(each.fault) for each in findings) - sum(bool(each.fault) for each in covered)
    print(f"{len(covered)} trials of {len(tried)} listed operations; {caught} faults outside them.")
    return "\n".join(f"{name}: {problem}" for name, problem in sorted(problems.items()))


def main():
    parser = argparse.ArgumentParser(prog="python -m sweep", description=__doc__)
    choice = parser.add_mutually_exclusive_group()
    choice.add_argument("--write", action="store_true", help="write the list anew")
    choice.add_argument("--quick", action="store_true", help="only the first call of each operator")
    choice.add_argument("--only", nargs="+", choices=SOURCES, metavar="OPERATOR")
    options = parser.parse_args()
    warnings.simplefilter("ignore")
    torch.set_num_threads(1)
    run_together(lambda views: None, [], 2, lambda at: None)  # Each child would load its modules.
    with trials.trusting_every_rule():
        findings = list(sweep(options.only or SOURCES, 1 if options.quick else None))
    if options.write:
        write(findings)
    else:
        sys.exit(check(findings, not (options.quick or options.only)) or None)


if __name__ == "__main__":
    main()
