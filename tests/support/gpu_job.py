"""The script of the soak's sbatch jobs. It looks at the GPUs that Slurm gave it, and records what else is on them.

It gets the lab's control socket, the file to record in, and the seconds to run. It reads `scontrol -d show job` on its
input, for Slurm sets no CUDA_VISIBLE_DEVICES where the device files are made up. It needs no site-packages.
"""

import json
import os
import re
import socket
import sys
import time
from pathlib import Path


def devices(control_socket, node):
    with socket.socket(socket.AF_UNIX) as player:
        player.connect(control_socket)
        player.sendall(f"POST /{node}/devices HTTP/1.0\r\nContent-Length: 2\r\n\r\n{{}}".encode())
        return json.loads(player.makefile("rb").read().partition(b"\r\n\r\n")[2])


def main(control_socket, records, seconds):
    spans = (span.split("-") for span in re.search(r"IDX:([\d,-]+)", sys.stdin.read())[1].split(","))
    node, indices = os.environ["SLURMD_NODENAME"], [n for span in spans for n in range(int(span[0]), int(span[-1]) + 1)]
    looks = devices(control_socket, node)
    time.sleep(float(seconds))
    looks += devices(control_socket, node)
    shared = [gpu for gpu in looks if gpu["index"] in indices and (gpu["mig"] or gpu["pods"])]
    record = {"job": int(os.environ["SLURM_JOB_ID"]), "node": node, "gpus": indices, "shared": shared}
    with Path(records).open("a") as file:
        file.write(json.dumps(record) + "\n")
    return bool(shared)


if __name__ == "__main__":
    sys.exit(main(*sys.argv[1:]))
