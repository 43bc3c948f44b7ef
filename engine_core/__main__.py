"""The engine core's process, which `frontend.core_client.replica` starts."""

from typing import NoReturn

from samebit.executor.lifeline import Lifeline, run_child


def main(lifeline: Lifeline) -> NoReturn:
    from samebit.engine_core.main import run_in_process

    run_in_process(lifeline)


if __name__ == "__main__":
    run_child(main)
