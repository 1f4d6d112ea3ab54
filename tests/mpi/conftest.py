import importlib.util
import os
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

# Ranks talk through shared memory and the loopback interface alone.
LOOPBACK = "lo0" if sys.platform == "darwin" else "lo"
ENVIRONMENT = {
    "UCX_TLS": "self,sm",
    "UCX_NET_DEVICES": LOOPBACK,
    "FI_PROVIDER": "tcp",
    "FI_TCP_IFACE": LOOPBACK,
}


@pytest.fixture(scope="session")
def launcher():
    if importlib.util.find_spec("mpi4py") is None:
        pytest.skip("needs mpi4py")
    folders = os.pathsep.join([str(Path(sys.executable).parent), os.environ.get("PATH", "")])
    if (path := shutil.which("mpiexec.hydra", path=folders)) is None:
        pytest.skip("needs MPICH's mpiexec, as in the mpich wheel")
    return [path, "-launcher", "fork", "-hosts", "127.0.0.1", "-iface", LOOPBACK]


@pytest.fixture(scope="session")
def start(launcher):
    """Starts Python on some ranks. Jobs that are left at the end are stopped."""
    jobs = []

    def start(ranks, *arguments):
        command = [*launcher, "-n", str(ranks), sys.executable, *map(str, arguments)]
        pipes = {"stdin": subprocess.DEVNULL, "stdout": subprocess.PIPE, "stderr": subprocess.PIPE}
        jobs.append(subprocess.Popen(command, env=os.environ | ENVIRONMENT, text=True, **pipes))
        return jobs[-1]

    yield start
    for job in jobs:
        job.kill()  # its proxy then ends the ranks
        job.wait()


@pytest.fixture(scope="session")
def mpiexec(start):
    def mpiexec(ranks, *arguments):
        job = start(ranks, *arguments)
        out, errors = job.communicate(timeout=180)
        lines = errors.splitlines(keepends=True)  # how long a compile takes is the machine's affair
        return job.returncode, out, "".join(x for x in lines if not x.startswith("compiling: "))

    return mpiexec
