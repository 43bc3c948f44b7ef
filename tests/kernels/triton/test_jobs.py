"""The GPU check's jobs survive each other's faults, crashes and hangs."""

import os
import time

from scripts.gpu.jobs import Job, run_jobs


def hang():
    time.sleep(600)


def test_a_job_that_fails_dies_or_hangs_costs_no_other_and_its_process_is_replaced():
    jobs = [Job("before", os.getpid), Job("fails", lambda: 1 / 0), Job("after", os.getpid)]
    jobs += [Job("dies", lambda: os._exit(3)), Job("hangs", hang), Job("last", os.getpid, True)]
    before, fails, after, dies, hangs, last = run_jobs(jobs, 1, job_seconds=3, total_seconds=600)
    assert len({before.found, after.found, last.found} - {None}) == 3
    assert "ZeroDivisionError" in fails.error
    assert "status 3" in dies.error and "out of time" in hangs.error


def test_the_deadline_ends_the_jobs_that_are_running_and_starts_no_more():
    jobs = [Job("hangs", hang), Job("is left", os.getpid)]
    assert list(run_jobs(jobs, 1, job_seconds=600, total_seconds=0.2)) == []
