"""The sandboxes, behind one interface. Each turns grants and a command into a plan."""

from .base import Sandbox
from .bubblewrap import Bubblewrap
from .process import Process
from .unconfined import Unconfined

SANDBOXES: dict[str, Sandbox] = {box.name: box for box in (Bubblewrap(), Process(), Unconfined())}
AUTOMATIC = ("bubblewrap", "process")
