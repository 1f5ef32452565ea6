"""Wires the service together: three listeners, the caches, and the loops of whichever replica leads."""

import asyncio
import gc
import socket
import ssl
from collections.abc import Iterator
from contextlib import AbstractAsyncContextManager, AsyncExitStack, contextmanager, nullcontext
from functools import partial

import uvicorn
from fastapi import APIRouter, FastAPI

from gresgate.certs.keeper import CertificateKeeper
from gresgate.cluster.dra import read_claims
from gresgate.cluster.handles import Cluster
from gresgate.cluster.history import History
from gresgate.cluster.observing import ObservingKube, observing
from gresgate.cluster.snapshot import Snapshot
from gresgate.config import PoolSettings, Settings, SlurmSettings
from gresgate.core.errors import Invalid
from gresgate.core.pools.provision import ProviderName
from gresgate.edits.origin import Edits, Origin
from gresgate.endpoints.answers import Answers
from gresgate.endpoints.debug import debug_routes
from gresgate.endpoints.gauges import refresh_gauges
from gresgate.endpoints.health import health_routes
from gresgate.endpoints.journal import Journal
from gresgate.endpoints.rights import Authorizer
from gresgate.endpoints.stalls import Stalls
from gresgate.endpoints.views import Views
from gresgate.extender.binder import Binder
from gresgate.extender.chooser import Chooser
from gresgate.extender.routes import extender_routes
from gresgate.kube.client import Kube
from gresgate.providers.api import Provider
from gresgate.providers.cluster_api import ClusterApi
from gresgate.reconcilers.leader import lead
from gresgate.runtime.heap import HeapTrimmer
from gresgate.runtime.lease import Lease
from gresgate.runtime.supervisor import Supervisor
from gresgate.runtime.work import run_all
from gresgate.slurm.api import Slurm
from gresgate.webhook.reports import report_routes
from gresgate.webhook.routes import webhook_routes
from gresgate.webhook.unknown_tenants import unknown_tenant_routes

_LAME_DUCK_SECONDS = 5  # for the Service to stop sending to a replica that ends
_DRAIN_SECONDS = 5
_NEW_OBJECTS = 10_000  # between collections. At Python's 700, most objects of a request in flight are walked twice.


async def serve(settings: Settings, identity: str, origin: Origin | None = None) -> None:
    """Runs until cancelled, and then lets requests finish and hands the lease over.

    It follows edits of the tenants and the token at their `origin`.
    """
    settings = settings.model_copy(deep=True)  # for its tenants are replaced in place
    async with AsyncExitStack() as stack:
        kube = watched = await stack.enter_async_context(Kube(settings.kubeconfig, compressed=False))
        slurm = backend = await stack.enter_async_context(slurm_backend(settings.slurm))
        providers = await _providers(settings.pools, kube, stack)
        if settings.observe_only:
            watched = await stack.enter_async_context(ObservingKube(settings.kubeconfig))
            slurm, providers = slurm and observing(slurm), {name: observing(p) for name, p in providers.items()}
        snapshot = Snapshot(kube, namespace=settings.namespace)
        cluster, chooser = Cluster(watched, snapshot), Chooser(snapshot)
        keeper = CertificateKeeper(kube, settings.namespace, settings.webhook)

        async def lead_once_ready() -> None:
            await chooser.was_ready.wait()  # pods that are admitted already come before the leader's own catching up
            await edits.caught_up()
            await lead(cluster, slurm, providers, settings)

        lease = Lease(kube, settings.namespace, identity, lead_once_ready)
        edits = Edits(origin or Origin(), settings, kube, backend, cluster.tenant_changes.notify, lambda: lease.held)
        journal, history = Journal(snapshot), History(cluster, settings.namespace)
        loops = Supervisor(snapshot, chooser, keeper, edits, lease, journal, history)
        answers = Answers(snapshot, lambda: chooser.inventory, settings, history, backend)
        authorizer = Authorizer(kube, snapshot, settings)
        views = Views(snapshot, settings, backend, authorizer, journal)

        checks = {"caches": lambda: chooser.ready, "certificate": keeper.ready.is_set, "tenants": edits.are_followed}
        health = health_routes(snapshot, loops, checks, lambda: refresh_gauges(snapshot, chooser.inventory, settings))
        pools = snapshot.pools
        admission = webhook_routes(
            settings,
            lambda: pools if pools.synced.is_set() else None,
            answers.answer,
            snapshot.nodes.get,
            snapshot.pods.get,
            partial(read_claims, kube),
        )
        extender = extender_routes(chooser, Binder(cluster, chooser, slurm, settings.installation))
        reports = report_routes(views.status, history.note_request)
        # Debug routes take bearer tokens, so they are served over TLS alone.
        over_tls = [
            admission,
            unknown_tenant_routes(),
            reports,
            debug_routes(kube, snapshot, authorizer, views),
            health,
        ]
        gc.freeze()  # the modules live for good, and walking them would make each full collection a stall
        gc.set_threshold(_NEW_OBJECTS)
        webhook = Listener(settings.webhook.host, settings.webhook.port, over_tls, keeper.context, _LAME_DUCK_SECONDS)
        others = (
            Listener(settings.extender.host, settings.extender.port, [extender]),
            Listener(settings.status.host, settings.status.port, [health]),
        )
        async with asyncio.TaskGroup() as tasks:
            tasks.create_task(run_all(*others, loops, Stalls(), HeapTrimmer()))
            await webhook.run()  # it ends before the rest, so that its last answers come from live caches


async def reconcile(kube: Kube, settings: Settings) -> None:
    """Runs the leader's reconcilers alone, with the caller's own rights, until cancelled."""
    async with AsyncExitStack() as stack:
        slurm = await stack.enter_async_context(slurm_backend(settings.slurm))
        providers = await _providers(settings.pools, kube, stack)
        cluster = Cluster(kube, Snapshot(kube, namespace=settings.namespace))
        async with asyncio.TaskGroup() as tasks:
            tasks.create_task(cluster.snapshot.run())
            tasks.create_task(lead(cluster, slurm, providers, settings))


def slurm_backend(settings: SlurmSettings | None) -> AbstractAsyncContextManager[Slurm | None]:
    if settings is None:
        return nullcontext()
    # Imported here, so that a site without Slurm starts sooner.
    from gresgate.slurm.library import LibrarySlurm
    from gresgate.slurm.rest import RestSlurm

    return RestSlurm(settings) if settings.backend == "rest" else LibrarySlurm(settings)


async def _providers(settings: PoolSettings, kube: Kube, stack: AsyncExitStack) -> dict[ProviderName, Provider]:
    providers: dict[ProviderName, Provider] = {}
    if settings.gke:
        try:
            from gresgate.providers.gke import Gke
        except ImportError:
            raise Invalid("pools.gke needs its extra: pip install 'gresgate[gke]'") from None
        providers["GKE"] = Gke(settings.gke)
    if settings.cluster_api:
        if settings.cluster_api.kubeconfig:
            kube = await stack.enter_async_context(Kube(settings.cluster_api.kubeconfig))
        providers["ClusterAPI"] = ClusterApi(kube, settings.cluster_api)
    return providers


def _listening_socket(host: str, port: int) -> socket.socket:
    """Opens a listener's socket.

    `::` stands for every address of the pod, whichever IP families its network and its kernel have.
    """
    if host != "::":
        return socket.create_server((host, port), family=socket.AF_INET6 if ":" in host else socket.AF_INET)
    both = socket.has_dualstack_ipv6()
    return socket.create_server(("", port), family=socket.AF_INET6 if both else socket.AF_INET, dualstack_ipv6=both)


class Listener(uvicorn.Server):
    """Serves routes on one port.

    Once cancelled, it serves on for `lame_duck_seconds`, and each reply closes its connection. The API server keeps
    connections to a replica that has left the Service, and refuses a pod if one is closed under its request.
    """

    def __init__(
        self,
        host: str,
        port: int,
        routers: list[APIRouter],
        tls: ssl.SSLContext | None = None,
        lame_duck_seconds: int = 0,
    ) -> None:
        app = FastAPI(openapi_url=None)
        for router in routers:
            app.include_router(router)
        config = uvicorn.Config(
            app,
            http="httptools",
            lifespan="off",
            log_config=None,
            access_log=False,
            proxy_headers=False,
            timeout_keep_alive=120,  # longer than Go's clients keep a connection, so none is closed under a request
            timeout_lame_duck=lame_duck_seconds,
            timeout_graceful_shutdown=_DRAIN_SECONDS,
            ssl_context_factory=(lambda *_: tls) if tls else None,
        )
        super().__init__(config)
        try:
            self._socket = _listening_socket(host, port)
        except OSError as error:
            raise Invalid(f"cannot listen on {host}:{port}: {error.strerror}") from None

    async def run(self) -> None:  # type: ignore[override]
        serving = asyncio.create_task(self.serve([self._socket]))
        try:
            await asyncio.shield(serving)
        finally:
            self.should_exit = True
            await serving

    @contextmanager
    def capture_signals(self) -> Iterator[None]:
        yield  # they belong to the process, not to one of its listeners
