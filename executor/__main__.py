"""A rank's process, which `executor.processes` starts."""

from typing import NoReturn

from samebit.executor.lifeline import Lifeline, run_child


def main(lifeline: Lifeline) -> NoReturn:
    from samebit.executor.processes import run_rank

    run_rank(lifeline)


if __name__ == "__main__":
    run_child(main)
