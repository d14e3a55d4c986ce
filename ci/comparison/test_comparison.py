"""Tests of `ci/compare` that need no peer. Run `python3 -B -m unittest discover -s ci`."""

import contextlib
import io
import os
import tempfile
import unittest
from dataclasses import replace
from pathlib import Path
from xml.etree import ElementTree

from . import CompareError, bands, imb, plot, tables
from .measure import measure
from .peers import PACKAGES, Peers
from .publish import publish, replace_section
from .results import LIMIT, OURS, YARDSTICK_TESTS, Results, Role, Row, parse_output
from .suites import (
    SUITES,
    Contender,
    imb_contenders,
    select,
    sweep_contenders,
    yardstick_contenders,
)

LATENCY, BANDWIDTH = Row("latency", 8, "us"), Row("bandwidth", 4096, "GB/s")


def example() -> Results:
    roles = {OURS: Role.OURS, "ours, pool": Role.VARIANT, "a": Role.PEER, "b": Role.PEER}
    results = Results({"CPU": "a: b"}, roles)
    results.samples[LATENCY] = {OURS: [1, 90, 2], "ours, pool": [0.1], "a": [4], "b": [8]}
    results.samples[BANDWIDTH] = {OURS: [9.99], "a": [5], "b": [10]}
    return results


def measure_script(role: Role, script: str, timeout: float = 20) -> Results:
    with contextlib.redirect_stderr(io.StringIO()):
        return measure([Contender("it", role, ["sh", "-c", script])], 3, [], timeout)[0]


class Selection(unittest.TestCase):
    def chosen(self, *patterns: str) -> list[str]:
        names = [OURS, "Open MPI UCX", "Open MPI UCX, no IPC"]
        lineups = {"suite": [Contender(name, Role.PEER, []) for name in names]}
        return [contender.name for contender in select(lineups, list(patterns))["suite"]]

    def test_a_key_picks_one_contender_and_a_star_several(self) -> None:
        self.assertEqual(self.chosen("open-mpi-ucx", OURS), [OURS, "Open MPI UCX"])
        self.assertEqual(self.chosen("*UCX*"), ["Open MPI UCX", "Open MPI UCX, no IPC"])

    def test_an_unknown_key_is_refused_with_the_known_ones(self) -> None:
        with self.assertRaisesRegex(CompareError, "open-mpi-ucx-no-ipc"):
            self.chosen(OURS, "ucx")


class Ratios(unittest.TestCase):
    def test_each_row_is_held_against_its_own_best_peer(self) -> None:
        results = example()
        self.assertEqual([results.best_peer(row) for row in results.rows()], ["a", "b"])
        self.assertEqual(results.ratio(LATENCY, "a"), 2)

    def test_the_mean_takes_the_rows_that_have_a_peer(self) -> None:
        results = example()
        results.add(Row("copy", 8, "GB/s"), "ours, pool", 5)
        self.assertAlmostEqual(results.geometric_mean() or 0, (2 * 0.999) ** 0.5)
        self.assertAlmostEqual(results.geometric_mean(["bandwidth"]) or 0, 2)
        self.assertIn("copy 8 B", tables.markdown(results, None))
        ElementTree.fromstring(plot.draw(SUITES["device"], results))

    def test_a_narrow_loss_is_shown_as_a_loss(self) -> None:
        self.assertIn("**0.99**", tables.markdown(example(), None))
        picture = plot.draw(replace(SUITES["device"], title="<title>"), example())
        strokes = [part.get("stroke") for part in ElementTree.fromstring(picture)]
        self.assertEqual(strokes.count(plot.LOSS_COLOUR), 1)

    def test_the_headline_has_a_dot_for_each_row_and_marks_losses(self) -> None:
        picture = ElementTree.fromstring(plot.headline({"device": example(), "host": Results()}))
        fills = [part.get("fill") for part in picture if part.tag.endswith("circle")]
        self.assertEqual(fills, [plot.OUR_COLOUR, plot.LOSS_COLOUR])

    def test_the_limit_is_its_best_round_and_no_peer(self) -> None:
        results = example()
        results.roles[LIMIT] = Role.LIMIT
        results.samples[LATENCY][LIMIT], results.samples[BANDWIDTH][LIMIT] = [1, 0.5, 1], [10, 20]
        self.assertEqual(results.ratios(), example().ratios())
        self.assertIn("| 2.00 | 0.500 | 25% |", tables.markdown(results, None))
        self.assertIn("| 9.99 | 20.0 | 50% |", tables.markdown(results, None))

    def test_results_survive_their_file(self) -> None:
        with tempfile.TemporaryDirectory() as folder:
            example().write(Path(folder, "host.csv"))
            self.assertEqual(Results.read(Path(folder, "host.csv")), example())

    def test_intel_s_tables_give_a_rate_or_the_slowest_rank_s_time(self) -> None:
        output = """# Benchmarking Unidir_put
            #    MODE: AGGREGATE
            #bytes #repetitions t[usec] Mbytes/sec
            0 2 0.39 0.00
            8 2 1.91 4.18
            # Benchmarking Ibcast_pure
            #bytes #repetitions t_min[usec] t_max[usec] t_avg[usec]
            0 2 0.06 0.12 0.09
            8 2 0.83 0.98 0.90
            16 time-out.; Time limit exceeded
            # Benchmarking Barrier
            #repetitions t_min[usec] t_max[usec] t_avg[usec]
            5 0.51 0.52 0.51
            # All processes entering"""
        rows = [("unidir_put/aggregate", 8, "MB/s"), ("ibcast", 8, "us"), ("barrier", 0, "us")]
        self.assertEqual(imb.parse_output(output), dict(zip(rows, [4.18, 0.98, 0.52])))

    def test_only_figures_are_taken_from_the_output(self) -> None:
        output = "test,memory,bytes,value,unit\nwarning\n\0latency,host,8,2,us\nrate,host,8,nan,x\n"
        self.assertEqual(parse_output(output), {LATENCY: 2})


class Bands(unittest.TestCase):
    def setUp(self) -> None:
        self.results = Results(roles={OURS: Role.OURS, "a": Role.PEER, "b": Role.PEER})
        for test, size, times in [
            ("scan", 8, [1, 2, 32]),
            ("scan/touched", 256, [1, 32, 8]),
            ("scan", 384, [4, 1, 4]),
            ("bcast", 1 << 20, [1, 4, 4]),
        ]:
            for name, time in zip(self.results.roles, times):
                self.results.add(Row(test, size, "us"), name, time)

    def test_a_cell_is_the_mean_of_its_rows_each_against_its_own_best_peer(self) -> None:
        self.assertEqual(
            bands.table(self.results)[1:],
            [
                ["scan", "4.00", "0.25", "-", "-", "1.58", "0.25 scan 384 B"],
                ["bcast", "-", "-", "-", "4.00", "4.00", "4.00 bcast 1 MiB"],
                ["all, plain", "2.00", "0.25", "-", "4.00", "1.25", "0.25 scan 384 B"],
                ["all, touched", "8.00", "-", "-", "-", "8.00", "8.00 scan/touched 256 B"],
                ["all", "4.00", "0.25", "-", "4.00", "2.00", "0.25 scan 384 B"],
            ],
        )

    def test_the_page_shows_the_losses(self) -> None:
        with tempfile.TemporaryDirectory() as folder:
            self.results.write(Path(folder, "host.csv"))
            publish(["host"], Path(folder), Path(folder, "page.md"))
            page = Path(folder, "host.md").read_text(encoding="utf-8")
            means = Path(folder, "page.md").read_text(encoding="utf-8")
            self.assertIn("(host.md) | - | 2.00 | **0.25** scan", means)
            self.assertEqual(Path(folder, "headline.svg").read_text().count("<circle"), 3)
        self.assertIn("| scan | 4.00 | **0.25** |", page)
        self.assertIn("peer: 2.00. To each peer alone: a 2.82, b 5.65. Lost bands: 1 of 3.", page)
        self.assertIn("Worst band: 0.25 (scan, to 8 KiB)", page)

    def test_threads_are_held_against_the_same_library_s_processes(self) -> None:
        for test, name, rate in [("processes", OURS, 8), ("threads", OURS, 2), ("threads", "a", 9)]:
            self.results.add(Row(test, 8, "Mmsg/s"), name, rate)
        self.assertTrue(bands.summary(self.results).endswith(": rankwire 25% of 8.00 M messages/s"))


class Commands(unittest.TestCase):
    def setUp(self) -> None:
        self.prefix = Path(self.enterContext(tempfile.TemporaryDirectory()))
        (self.prefix / "bin").mkdir()
        for program in ["sweep", "yardstick"]:
            (self.prefix / "bin" / program).touch()
        self.peers = Peers(self.prefix, dict.fromkeys(PACKAGES, "none"))
        self.peers.bare = None

    def jobs(self, entrants: list[Contender]) -> list[str]:
        commands = (" ".join(it.command).partition("core ")[2] for it in entrants)
        return [command.replace(f"{self.prefix}/bin/", "") for command in commands]

    def test_threads_get_a_run_of_their_own(self) -> None:
        entrants = sweep_contenders(SUITES["host-16"], self.prefix, self.peers, None, ["-x"])
        jobs = ["-n 16 sweep --tests * -x", "-n 16 sweep --tests threads -x"]
        self.assertEqual(self.jobs(entrants), jobs)

    def test_the_yardstick_s_names_still_choose_host_rows(self) -> None:
        tests = ["latency", "rate", "copy"]
        entrants = sweep_contenders(SUITES["host"], self.prefix, self.peers, tests, [])
        bench = "-n 2 rankwire bench --memory host --tests copy --csv"
        self.assertEqual(self.jobs(entrants), ["-n 2 sweep --tests pingpong,processes", bench])

    def test_intel_s_binary_runs_on_us_and_on_intel_mpi_over_loopback(self) -> None:
        (self.prefix / "bin/IMB-MPI1").touch()
        peers = Peers(
            self.prefix, {"mpich": "none", "libfabric": "none", "intel": str(self.prefix)}
        )
        ours, intel = imb_contenders(SUITES["imb-tcp"], self.prefix, peers, ["ping*"], "8-64K")
        self.assertIn("--replace-mpi", ours.command)
        self.assertEqual(
            self.jobs([ours]), ["-n 2 IMB-MPI1 -npmin 2 -msglog 3:16 pingpong pingping"]
        )
        self.assertEqual(intel.command[-9:], ours.command[-9:])
        self.assertEqual(intel.environment["FI_TCP_IFACE"], "lo")
        with self.assertRaisesRegex(CompareError, "one range"):
            imb_contenders(SUITES["imb"], self.prefix, peers, None, "8,100")

    def test_a_gpu_suite_gives_each_rank_its_memory_and_has_only_its_own_tests(self) -> None:
        entrants = yardstick_contenders("mixed", self.prefix, self.peers, ["rate"])
        job = "-n 1 yardstick device rate : -n 1 yardstick host rate"
        self.assertEqual(self.jobs(entrants)[0], job)
        with self.assertRaisesRegex(CompareError, "bcast"):
            yardstick_contenders("mixed", self.prefix, self.peers, ["bcast"])


class Runs(unittest.TestCase):
    def test_every_round_gives_a_sample(self) -> None:
        results = measure_script(Role.OURS, "echo latency,host,8,2,us")
        self.assertEqual(results.samples, {LATENCY: {"it": [2, 2, 2]}})

    @unittest.skipIf(len(os.sched_getaffinity(0)) < 2, "the bare program needs two cores")
    def test_the_bare_program_has_a_socket_s_limit_for_every_row(self) -> None:
        with tempfile.TemporaryDirectory() as cache:
            command = [str(Peers(Path(cache), {}).bare), "host-tcp", ",".join(YARDSTICK_TESTS)]
            results, failed = measure([Contender(LIMIT, Role.LIMIT, command)], 1, [], 600)
            self.assertEqual((failed, len(results.rows())), ([], 21))

    def test_a_failed_run_counts_for_a_peer_and_not_for_us(self) -> None:
        script = "echo latency,host,8,2,us; exit 3"
        self.assertEqual(measure_script(Role.PEER, script).median(LATENCY, "it"), 2)
        self.assertIsNone(measure_script(Role.OURS, script).median(LATENCY, "it"))

    def test_a_run_that_hangs_is_ended_and_recorded(self) -> None:
        results = measure_script(Role.PEER, "sleep 60", timeout=0.1)
        self.assertEqual(results.facts, {"it failed": "no end within 0.1 s in round 1"})


class Page(unittest.TestCase):
    def test_only_the_marked_part_changes(self) -> None:
        page = replace_section("intro\n", "host", "old") + "outro\n"
        self.assertEqual(replace_section(page, "host", "new"), page.replace("old", "new"))

    def test_a_lone_marker_is_an_error(self) -> None:
        with self.assertRaises(CompareError):
            replace_section("<!-- compare:host -->\ntext", "host", "new")
