"""Slurm's commands for one job on one node, which is this machine. The first argument names one.

It keeps its state in the working folder, and leaves the job queued if `cluster_is_full` is there.
"""

import json
import os
import signal
import socket
import subprocess
import sys
from pathlib import Path

import psutil

STATE, PID, SCRIPT = Path("state"), Path("job.pid"), Path("submitted.sh")


def sbatch():
    SCRIPT.write_text(sys.stdin.read())
    STATE.write_text("PENDING")
    if not Path("cluster_is_full").exists():
        with Path("job.log").open("w") as log:
            job = subprocess.Popen(["bash", SCRIPT], stdout=log, stderr=log, start_new_session=True)
        PID.write_text(str(job.pid))
        STATE.write_text("RUNNING")
    print("Submitted batch job 1")


def srun(*command):
    os.execvpe(command[0], command, os.environ | {"SLURM_NODEID": "0"})


def squeue(*_):
    resources = {"nodes": {"allocation": [{"name": socket.gethostname()}]}}
    print(json.dumps({"jobs": [{"job_state": [STATE.read_text()], "job_resources": resources}]}))


def scancel(_):
    STATE.write_text("CANCELLED")
    if PID.exists():
        job = psutil.Process(int(PID.read_text()))
        for process in [job, *job.children(recursive=True)]:
            process.send_signal(signal.SIGKILL)


if __name__ == "__main__":
    globals()[sys.argv[1]](*sys.argv[2:])
