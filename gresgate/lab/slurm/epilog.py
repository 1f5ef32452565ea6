"""The lab's Epilog: the shipped script, pointed at the fences of the node that it runs for.

Two files in a node's root change it there. `no-epilog` takes it away, and `fence-seconds` holds another bound.
"""

from pathlib import Path
from shlex import quote

from gresgate.lab.plan import Plan
from gresgate.lab.source import EPILOG


def write_epilog(plan: Plan) -> Path:
    """Writes the program that Slurm is to run, and returns its path."""
    program = plan.runtime / "epilog"
    program.write_text(
        f"""#!/bin/sh
root={quote(str(plan.root_of("")))}/$SLURMD_NODENAME
seconds={plan.shape.fence_seconds}
[ -e "$root/no-epilog" ] && exit 0
[ -e "$root/fence-seconds" ] && read -r seconds <"$root/fence-seconds"
exec /bin/sh {quote(str(EPILOG))} "$root/run/gresgate/fence" "$seconds"
"""
    )
    program.chmod(0o755)
    return program
