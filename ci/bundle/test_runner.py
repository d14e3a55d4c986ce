"""Tests of a bundle's `run`, with shell scripts for test programs."""

import contextlib
import io
import os
import tarfile
import tempfile
import unittest
from pathlib import Path
from unittest import mock

from .parts import LIBFABRIC_CUDA, PACKED
from .runner import run_parts, unpack

PASSES = "echo 'test result: ok. 2 passed; 0 failed; 1 ignored; 0 measured'"
SKIPS = "echo 'test result: ok. 0 passed; 0 failed; 3 ignored; 0 measured'"


def run(*scripts: str, timeout: int = 60) -> tuple[bool, str]:
    with tempfile.TemporaryDirectory() as folder:
        programs = [Path(folder, f"program{index}") for index in range(len(scripts))]
        for program, script in zip(programs, scripts):
            program.write_text(f"#!/bin/sh\n{script}\n")
            program.chmod(0o755)
        with contextlib.redirect_stdout(io.StringIO()) as output:
            suite = {"suite": list(map(str, programs))}
            succeeded = run_parts(suite, None, timeout, Path(folder), dict(os.environ))
    return succeeded, output.getvalue()


class Unpacking(unittest.TestCase):
    @mock.patch.dict(os.environ, clear=True)
    def test_only_the_libfabrics_that_were_packed_are_named(self) -> None:
        with tempfile.TemporaryDirectory() as bundle, tempfile.TemporaryDirectory() as home:
            source = Path(bundle, "source")
            source.write_bytes(b"library")
            with tarfile.open(Path(bundle, PACKED), "w:xz") as archive:
                archive.add(source, f"{LIBFABRIC_CUDA}/libfabric.so.1")
            environment = unpack(Path(bundle), Path(home))
            library = Path(environment["TEST_LIBFABRIC_CUDA"], "libfabric.so.1")
            self.assertEqual(library.read_bytes(), b"library")
            self.assertNotIn("TEST_LIBFABRIC2", environment)


class Verdicts(unittest.TestCase):
    def test_a_part_passes_only_if_some_test_ran(self) -> None:
        self.assertTrue(run(SKIPS, PASSES)[0])
        self.assertFalse(run(SKIPS)[0])

    def test_a_program_that_ends_without_a_result_fails(self) -> None:
        self.assertFalse(run("exit 0", PASSES)[0])

    def test_a_failure_is_shown_and_the_rest_still_runs(self) -> None:
        succeeded, output = run(f"{PASSES}; echo wrong bytes; exit 101", PASSES)
        self.assertFalse(succeeded)
        self.assertIn("wrong bytes", output)
        self.assertRegex(output, r"ok .*program1: 2 passed")

    def test_a_hang_is_ended(self) -> None:
        succeeded, output = run("sleep 600", timeout=1)
        self.assertFalse(succeeded)
        self.assertIn("timed out", output)
