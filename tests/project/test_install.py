"""Installing, with a C++ compiler and without, and the commands after that."""

import platform
import shutil
import subprocess
import sys
import sysconfig
from pathlib import Path

import pytest
import torch
from test_cli import ROOT, normfuse

from normfuse.backends.cpu import library
from normfuse.tools import machine
from normfuse.tools.cli import check

CMAKE, MAKE = map(shutil.which, ("cmake", "make"))
needs_cmake = pytest.mark.skipif(not (CMAKE and MAKE), reason="needs cmake and make")
# What scikit-build-core passes, where the user names no compiler.
PYTHONS = {"CXX": sysconfig.get_config_var("CXX").split()[0].rpartition("/")[2]}


def configure(folder, **environment):
    """CMake's first step, with only `folder` to find programs in."""
    options = [f"-DPython_EXECUTABLE={sys.executable}", f"-DCMAKE_MAKE_PROGRAM={MAKE}"]
    command = [CMAKE, "-S", ROOT, "-B", folder / "build", *options]
    done = subprocess.run(
        command, env={"PATH": str(folder), **environment}, capture_output=True, text=True
    )
    return done.returncode, " ".join(done.stderr.split())


@needs_cmake
@pytest.mark.parametrize("environment", [{}, PYTHONS], ids=["unset", "python's"])
def test_no_compiler_is_a_warning_and_a_broken_one_an_error(tmp_path, environment):
    status, errors = configure(tmp_path, **environment)
    assert status == 0 and "installed without its CPU kernels" in errors

    (broken := tmp_path / "clang++").write_text("#!/bin/sh\nexit 1\n")
    broken.chmod(0o755)
    status, errors = configure(tmp_path, **environment)
    assert status != 0 and str(broken) in errors


@needs_cmake
def test_a_named_compiler_must_exist(tmp_path):
    status, errors = configure(tmp_path, CXX="g++-99")
    assert status != 0 and "g++-99" in errors


@needs_cmake
@pytest.mark.skipif(platform.machine() != "x86_64", reason="AVX-512 is x86's")
def test_only_a_portable_build_has_avx512_where_the_processor_does_not(tmp_path):
    def builds_avx512(portable):
        options = [f"-DPython_EXECUTABLE={sys.executable}", f"-DNORMFUSE_PORTABLE={portable}"]
        subprocess.run([CMAKE, "-S", ROOT, "-B", tmp_path, *options], check=True)
        return "avx512" in (tmp_path / "CMakeFiles/TargetDirectories.txt").read_text()

    assert builds_avx512("ON")
    assert builds_avx512("OFF") == ("avx512f" in Path("/proc/cpuinfo").read_text())


@pytest.mark.parametrize("built", [["avx2"], ["avx512", "avx2"]])
def test_info_tells_of_a_build_from_a_lesser_processor(built, monkeypatch):
    monkeypatch.setattr(torch.backends.cpu, "get_cpu_capability", lambda: "AVX512")
    loaded = library.load()._replace(supported=built)
    monkeypatch.setattr(library, "load", lambda: loaded)
    assert ("NORMFUSE_PORTABLE" in normfuse("info")) == ("avx512" not in built)


@pytest.fixture
def no_library(fresh_backends, monkeypatch):
    monkeypatch.setattr(library, "_LIBRARY", "absent.so")


def test_info_tells_how_to_get_the_library(request):
    assert "compiler" not in normfuse("info")
    request.getfixturevalue("no_library")
    output = " ".join(normfuse("info").split())
    assert "this install has no CPU kernels" in output and "install a C++20 compiler" in output


@pytest.mark.parametrize("command", [["check", "--device", "cpu"], ["bench"], ["try", "."]])
def test_the_cpu_is_refused_in_one_line(no_library, command):
    (line,) = normfuse(*command, status=1).splitlines()
    assert "no kernels serve cpu" in line and "`normfuse info` tells how" in line


def test_check_goes_on_to_a_gpu(no_library, monkeypatch, capsys):
    monkeypatch.setattr(machine, "devices", lambda: [torch.device("cpu"), torch.device("cuda:0")])
    assert check._every_device() == ["cuda:0"]
    assert "cpu is not checked" in capsys.readouterr().out
