"""Takes the tenants from an edited configuration. Its other keys take effect at the next start."""

import asyncio
import json
import logging
from collections.abc import Callable, Mapping

from gresgate.config import Settings, settings_in
from gresgate.core.errors import Invalid
from gresgate.core.slurm.tenants import Tenant
from gresgate.edits.sources import Edit

log = logging.getLogger(__name__)

# The chart's note on its ConfigMap of what it has told the API server about each tenant.
_MATCHED = "gresgate.io/matched-tenants"


class Tenants:
    name = "tenants"

    def __init__(self, running: Settings, environment: Mapping[str, str], on_change: Callable[[str], None]) -> None:
        assert running.slurm
        self._running = running
        self._tenants = running.slurm.tenants
        self._environment = environment
        self._on_change = on_change

    async def take(self, edit: Edit) -> None:
        """Checks the whole configuration, for a misspelt key above the tenants would seem to remove them all."""
        edited = await asyncio.to_thread(settings_in, edit.content, self._environment)
        if edited.installation != self._running.installation:
            raise Invalid(f"installation must stay {self._running.installation!r}, or its jobs and pools would leak")
        if edited.slurm is None:
            raise Invalid("the section slurm is gone; to run without Slurm, restart the service")
        if matched := edit.annotations.get(_MATCHED):
            _check_matched(edited.slurm.tenants, matched)
        self._replace(edited.slurm.tenants)
        if edited != self._running:
            log.info("keys other than slurm.tenants were edited, and take effect at the next start")

    def _replace(self, edited: Mapping[str, Tenant]) -> None:
        """Replaces them all between two awaits, so that no request sees half of an edit."""
        before = dict(self._tenants)
        self._tenants.clear()
        self._tenants.update(edited)
        for namespace in sorted(before.keys() | edited.keys()):
            if (old := before.get(namespace)) != (new := edited.get(namespace)):
                log.info("tenant %s is %s", namespace, "changed" if old and new else "added" if new else "removed")
                self._on_change(namespace)


def _check_matched(tenants: Mapping[str, Tenant], note: str) -> None:
    """Refuses an edit that the API server must know of too, or it would not send the webhook the right pods."""
    try:
        matched = dict(json.loads(note))
    except (ValueError, TypeError):
        raise Invalid(f"the annotation {_MATCHED} is the chart's; restore it with `helm upgrade`") from None
    needed = {namespace: _to_match(tenant) for namespace, tenant in tenants.items()}
    if differing := sorted(name for name in needed.keys() | matched.keys() if needed.get(name) != matched.get(name)):
        raise Invalid(
            f"the webhook's match conditions must change too, for {', '.join(differing)}; "
            "edit the chart's values, and run `helm upgrade`"
        )


def _to_match(tenant: Tenant) -> dict[str, bool]:
    return {"allPods": tenant.all_pods, "users": bool(tenant.users)}
