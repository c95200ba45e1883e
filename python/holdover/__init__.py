"""Sandboxes for AI agents that remember their files.

    with Holdover() as holdover, holdover.lease("user:alice") as lease:
        print(lease.exec("date >> notes; cat notes").stdout)

`AsyncHoldover` is the same, with `await`.
"""

from ._async.client import AsyncHoldover as AsyncHoldover
from ._async.lease import AsyncHold as AsyncHold
from ._async.lease import AsyncLease as AsyncLease
from ._async.processes import AsyncProcess as AsyncProcess
from ._async.sandbox import AsyncSandbox as AsyncSandbox
from ._async.sockets import AsyncTerminal as AsyncTerminal
from ._async.sockets import AsyncTunnel as AsyncTunnel
from ._async.streams import AsyncExecution as AsyncExecution
from ._async.streams import AsyncStream as AsyncStream
from ._options import Credential as Credential
from ._sync.client import Holdover as Holdover
from ._sync.lease import Hold as Hold
from ._sync.lease import Lease as Lease
from ._sync.processes import Process as Process
from ._sync.sandbox import Sandbox as Sandbox
from ._sync.sockets import Terminal as Terminal
from ._sync.sockets import Tunnel as Tunnel
from ._sync.streams import Execution as Execution
from ._sync.streams import Stream as Stream
from .errors import *
from .models import CellError as CellError
from .models import CellOutput as CellOutput
from .models import CellStatus as CellStatus
from .models import Change as Change
from .models import Chunk as Chunk
from .models import CommandRecord as CommandRecord
from .models import Exit as Exit
from .models import File as File
from .models import FileDetails as FileDetails
from .models import FileEvent as FileEvent
from .models import HoldStatus as HoldStatus
from .models import Lines as Lines
from .models import Match as Match
from .models import Matches as Matches
from .models import MimeBundle as MimeBundle
from .models import NewPreview as NewPreview
from .models import Output as Output
from .models import Paths as Paths
from .models import PortAnswer as PortAnswer
from .models import Preview as Preview
from .models import ProcessInfo as ProcessInfo
from .models import ProcessOutput as ProcessOutput
from .models import Receipt as Receipt
from .models import Resources as Resources
from .models import RunningProcess as RunningProcess
from .models import ScopeStatus as ScopeStatus
from .models import Snapshot as Snapshot
from .models import ToolAnswer as ToolAnswer
from .models import ToolImage as ToolImage
from .models import Turn as Turn
from .models import TurnRecord as TurnRecord
from .models import Usage as Usage
