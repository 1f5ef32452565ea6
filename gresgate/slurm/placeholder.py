"""A placeholder's batch script, and the signals that end it.

Slurm takes a job's final state from its script's exit code, and signals are all that reaches a running script. So an
exit code is sent as three octal digits, one real-time signal each. They may arrive in any order, and more than once.
"""

GONE_SIGNAL = "SIGUSR1"
_FIRST_SIGNALS = {"high": 56, "middle": 48, "low": 40}  # for a digit of 0. Linux's real-time signals are 34 to 64.
_DIGIT_TRAPS = "\n".join(
    f'for d in 0 1 2 3 4 5 6 7; do trap "{place}=$d; exit_if_told" $(({first} + d)); done'
    for place, first in _FIRST_SIGNALS.items()
)

# Outliving SIGTERM keeps the GPUs held for KillWait while the pod stops. SIGUSR1 says that the pod has gone already.
SCRIPT = f"""#!/bin/sh
exit_if_told() {{
    if [ "$high" ] && [ "$middle" ] && [ "$low" ]; then exit $((0$high$middle$low)); fi
    if [ "$ended" ] && [ "$gone" ]; then exit 0; fi
}}
trap 'ended=1; exit_if_told' TERM
trap 'gone=1; exit_if_told' USR1
{_DIGIT_TRAPS}
while :; do sleep 60 & wait $!; done
"""


def exit_signals(exit_code: int) -> list[int]:
    """Returns the signals that make the script exit with this code. One that no process can exit with becomes 255."""
    digits = f"{exit_code if 0 <= exit_code <= 255 else 255:03o}"
    return [first + int(digit) for first, digit in zip(_FIRST_SIGNALS.values(), digits, strict=True)]
