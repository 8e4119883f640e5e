"""Just enough of sbatch, srun, scontrol and sacct for submitit. An array's tasks run in turn, in the background.

The first task is pre-empted once, as soon as the file named by PREEMPT_AT exists.
"""

import os
import pathlib
import re
import signal
import subprocess
import sys
import time

command, arguments = pathlib.Path(sys.argv[0]).name, sys.argv[1:]
requeued = pathlib.Path(sys.argv[0]).with_name("requeued")

if command == "srun":
    log = arguments[arguments.index("--output") + 1]
    for mark, value in {"%A_%a": os.environ["SLURM_JOB_ID"], "%j": os.environ["SLURM_JOB_ID"], "%t": "0"}.items():
        log = log.replace(mark, value)
    os.dup2(os.open(log, os.O_WRONLY | os.O_CREAT | os.O_APPEND), 1)
    os.dup2(1, 2)
    program = arguments[arguments.index("submitit.core._submit") - 3 :]
    os.execvp(program[0], program)
elif command == "scontrol":
    requeued.write_text(arguments[1])
elif command == "sacct":
    state = "COMPLETED" if requeued.with_name("ended").exists() else "RUNNING"
    print("JobID|State|NodeList", *(f"{job}|{state}|node" for job in ("7", "7_0", "7_1")), sep="\n")
elif command == "sbatch":
    script = pathlib.Path(arguments[0]).read_text()
    pathlib.Path(sys.argv[0]).with_name("submitted").write_text(script)
    print("Submitted batch job 7", flush=True)
    if os.fork():
        sys.exit()
    for stream in (1, 2):  # submitit reads both to their end.
        os.dup2(os.open(os.devnull, os.O_WRONLY), stream)
    array = re.search(r"--array=0-(\d+)", script)
    for task in range(int(array[1]) + 1 if array else 1):
        names = {"SLURM_JOB_ID": f"7_{task}", "SLURM_ARRAY_JOB_ID": "7", "SLURM_ARRAY_TASK_ID": str(task)}
        names = names if array else {"SLURM_JOB_ID": "7"}
        launch = ["bash", "-c", script.replace("\nsrun ", "\nexec srun ")]
        job = subprocess.Popen(launch, env=os.environ | names)
        if task == 0:
            while job.poll() is None and not os.path.exists(os.environ["PREEMPT_AT"]):
                time.sleep(0.01)
            job.send_signal(signal.SIGUSR2)
        job.wait()
        if requeued.exists() and requeued.read_text() == names["SLURM_JOB_ID"]:
            subprocess.run(launch, env=os.environ | names)
    requeued.with_name("ended").touch()
