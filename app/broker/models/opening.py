"""Opens a lease for a model, once its borrower has been admitted."""

from collections.abc import Callable

from ...errors import NotShared, SetupError
from ...protocol.devices import LLAMA, Device
from ...protocol.lease import Open
from ...protocol.terms import Terms
from ...store.pairings import Borrower
from ..catalog import Catalog
from ..leases import Lease, Leases
from ..relay import Relay
from ..workers.process import WorkerConfig
from .confined import ConfinedServer
from .host import Host, Server
from .own_server import OwnServer, UsedModels
from .shelf import Shelf


async def open_model(
    leases: Leases, device: Device, terms: Terms, borrower: Borrower, request: Open, make: Callable[[Lease], Server]
) -> tuple[Lease, Relay]:
    lease, host = leases.begin(device.offered(paired=True), terms, borrower, Host, request)
    host.start(make(lease), lambda reason: leases.end_one(lease, reason))
    return await leases.serve(lease, host.ready(), request.grace_s)


def confined_server(
    leases: Leases, catalog: Catalog, config: WorkerConfig, shelf: Shelf, device: Device
) -> Callable[[Lease], Server]:
    engines = catalog.engines
    llama = engines.interpreter.llama if engines.interpreter else None
    if llama is None or LLAMA not in catalog.as_lent(device).engines:
        raise SetupError(
            f"{leases.lender} has no llama.cpp for its {device.name}", "Its owner should run `neargpu install`."
        )

    return lambda lease: ConfinedServer(lease, leases, engines.inventory, llama, config, shelf)


def own_server(leases: Leases, used: UsedModels, terms: Terms) -> Callable[[Lease], Server]:
    if terms.server is None:
        raise NotShared(f"{leases.lender} no longer lends a server of its own", "`neargpu models` lists what there is.")

    def make(lease: Lease) -> Server:
        lease.on_own_server = True
        return OwnServer(lease, leases, used)

    return make
