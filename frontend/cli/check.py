"""`samebit check MODEL`, or `samebit check --url URL`"""

import argparse

from samebit.frontend.api.engine_args import EngineArgs

_COLUMNS = "{:<34} {:>8} {:>7}  {}"


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.epilog = "Exits with 1 if any result differs or any row fails, and otherwise with 0."
    parser.add_argument(
        "model",
        metavar="MODEL",
        nargs="?",
        help="a hub name, a folder or a GGUF file; with --url, its name there",
    )
    server = parser.add_argument_group("an OpenAI-compatible server, in place of a model here")
    server.add_argument("--url", help="such as http://127.0.0.1:8000/v1; gets 96 short requests")
    server.add_argument("--api-key", metavar="KEY", help="sent to that server only")
    EngineArgs.add_cli_args(parser)


def run(args: argparse.Namespace) -> int:
    from samebit.frontend.check.engine import Row, check_model
    from samebit.frontend.check.server import check_server

    if args.url is not None:
        rows = check_server(args.url, args.model, args.api_key)
    elif args.model is not None:
        rows = check_model(EngineArgs.from_cli_args(args))
    else:
        raise ValueError("give a MODEL to check on this machine, or a server's --url")
    done: list[Row] = []
    for row in rows:
        if not done:
            print(_COLUMNS.format("against each request alone", "compared", "differ", "evidence"))
        counts = (row.compared, row.differing) if row.compared else ("-", "-")
        print(_COLUMNS.format(row.condition, *counts, row.evidence), flush=True)
        done.append(row)
    compared, differing = sum(r.compared for r in done), sum(r.differing for r in done)
    failed, untested = sum(r.failed for r in done), sum(not r.compared for r in done)
    summary = f"{differing:,} of {compared:,} results differ."
    if untested:
        summary += f" {untested} of {len(done)} conditions were not tested."
    print(f"\n{summary}")
    return 1 if differing or failed else 0
