"""What an admin can change while gresgate runs. The chart makes the ConfigMap, and the commands write to it."""

import math
from datetime import datetime

from gresgate.core.objects.records import Record, Resource

NAME = "gresgate-switches"
FOREVER = "further notice"


class Switches(Record, frozen=True):
    paused_until: str = ""
    uninstall: str = ""  # a token that is new for each question
    answered: str = ""  # the token that `remaining` answers
    remaining: str = ""

    def is_paused(self, now: float) -> bool:
        """Says whether deletions are paused. A time that cannot be read pauses for good, which is the safe side."""
        try:
            end = datetime.fromisoformat(self.paused_until).timestamp() if self.paused_until else 0
        except ValueError:
            end = math.inf
        return now < end


class SwitchesConfigMap(Resource, frozen=True):
    data: Switches = Switches()
