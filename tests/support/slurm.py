"""What tests see of a real Slurm beyond its API."""

from contextlib import suppress

import psutil


def placeholder_sleeps(lab, job_id):
    """Whether the job's script has set its traps and started to wait."""
    script = f"{lab.real_slurm.folder}/spool/"
    for process in psutil.process_iter():
        with suppress(psutil.Error):
            words = process.cmdline()
            if len(words) > 1 and words[1].startswith(script) and f"/job{job_id:05}/" in words[1]:
                return bool(process.children())
    return False
