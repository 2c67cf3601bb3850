"""A pytest plugin that lists the tests, or runs a batch of them, and writes what it finds beside the batch's log."""

import json
from collections.abc import Generator
from pathlib import Path

import pytest


def pytest_addoption(parser: pytest.Parser) -> None:
    parser.addoption("--batch", type=Path, help="BATCH.tests holds the ids to run, and BATCH.passed gets those that do")


@pytest.hookimpl(trylast=True)
def pytest_collection_modifyitems(config: pytest.Config, items: list[pytest.Item]) -> None:
    listing = config.getoption("--batch").with_suffix(".tests")
    if config.getoption("--collect-only"):
        listing.write_text(json.dumps([_describe(item) for item in items]))
    else:
        wanted = set(listing.read_text().splitlines())
        items[:] = [item for item in items if item.nodeid in wanted]


@pytest.hookimpl(wrapper=True)
def pytest_runtest_makereport(item: pytest.Item) -> Generator[None, pytest.TestReport, pytest.TestReport]:
    report = yield
    if report.when == "call" and report.passed:
        with item.config.getoption("--batch").with_suffix(".passed").open("a") as passed:
            print(item.nodeid, file=passed)
    return report


def _describe(item: pytest.Item) -> dict[str, object]:
    marks = {mark.name for mark in item.iter_markers()}
    return {"id": item.nodeid, "is_short": "racecheck" in marks, "needs_cache": "graph" in marks}
