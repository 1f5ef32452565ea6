"""Answers `gresgate status` and the live page, with only the names that the asker may see."""

from collections.abc import Iterator

from msgspec.structs import replace

from gresgate import metrics
from gresgate.cluster.overview import Overview
from gresgate.cluster.slurm_view import SlurmView
from gresgate.cluster.snapshot import Snapshot
from gresgate.config import Settings
from gresgate.core.errors import Invalid
from gresgate.core.objects.records import UserInfo
from gresgate.core.report.slurm_state import Rights, SlurmState
from gresgate.core.report.status import Query, Status, pages_of
from gresgate.core.report.usage import HELD_BY_US, Whose, rows_of
from gresgate.core.scheduling.time_limits import spell_time
from gresgate.endpoints import page
from gresgate.endpoints.journal import Journal
from gresgate.endpoints.rights import Authorizer
from gresgate.runtime.turns import in_turns
from gresgate.slurm.api import Slurm, Surveying

_DAY = 86400
_TOKEN_NOTICE_SECONDS = 14 * _DAY


class Views:
    def __init__(
        self, snapshot: Snapshot, settings: Settings, slurm: Slurm | None, authorizer: Authorizer, journal: Journal
    ) -> None:
        self._snapshot = snapshot
        self._settings = settings
        self._slurm = slurm
        self._authorizer = authorizer
        self._journal = journal
        self._jobs = SlurmView(slurm, slurm.survey, snapshot) if slurm and isinstance(slurm, Surveying) else None
        self._overview = Overview(snapshot)

    async def status(self, query: Query, user: UserInfo) -> Status:
        if not self._snapshot.is_synced:
            raise Invalid("gresgate has not read the cluster yet; try again")
        return (await self._view(query, user))[0]

    async def page(self, query: Query, user: UserInfo) -> dict[str, object]:
        status, rights = await self._view(query, user)
        if query.page >= (pages := pages_of(status, query)):
            return await self.page(replace(query, page=pages - 1), user)
        return page.view(self._snapshot, self._journal, status, query, rights)

    async def usage(self, days: int, user: UserInfo) -> dict[str, object]:
        """Returns each day's hours by namespace. The use of sbatch jobs and of hidden namespaces has no name."""
        from gresgate.cluster.usage import read_usage  # whose HTTP client a site without Slurm need not load

        snapshot, rights = self._snapshot, await self._authorizer.rights_of(user)
        end = int(snapshot.now())
        start = (end // _DAY - days + 1) * _DAY
        usage = await read_usage(
            self._settings, self._slurm, list(snapshot.nodes), list(snapshot.gpu_nodes), start, end
        )
        spans = [
            span if rights.shows_namespace(span.whose.namespace) else span._replace(whose=Whose())
            for span in usage.spans
            if span.whose.profile not in HELD_BY_US
        ]
        by_day = [
            {"start": day, "rows": rows_of(spans, ["namespace"], day, day + _DAY)}
            async for day in in_turns(range(start, end, _DAY), 1)
        ]
        return {"days": by_day, "missing": usage.missing}

    async def _view(self, query: Query, user: UserInfo) -> tuple[Status, Rights]:
        slurm = await self._jobs.current() if self._jobs else SlurmState()
        rights = await self._authorizer.rights_of(user)
        rights = rights._replace(slurm_users=None) if slurm.are_public else rights
        status = await self._overview.status(query, slurm, rights)
        return replace(status, notices=[*self._notices(), *status.notices]), rights

    def _notices(self) -> Iterator[str]:
        now, switches = self._snapshot.now(), self._snapshot.switches
        if switches.is_paused(now):
            yield f"Deletions are paused until {switches.paused_until}"
        if self._slurm and not self._jobs:
            yield "Slurm's own jobs are not shown, for only the backend rest reads them"
        expiry = next(iter(metrics.TOKEN_EXPIRY.collect())).samples[0].value
        if 0 < expiry < now + _TOKEN_NOTICE_SECONDS:
            yield f"The Slurm token {'expired' if expiry < now else 'expires'} at {spell_time(expiry)}"
