"""The `none` sandbox, for trusted code. It is used only when named."""

from .base import Plan, new_host_folder, with_private_folders
from .grants import Grants


class Unconfined:
    name = "none"
    remedy = "check that the interpreter starts"

    def plan(self, grants: Grants, command: list[str]) -> Plan:
        folder = new_host_folder()
        env = with_private_folders(grants, f"{folder}/template")
        return Plan(command, env, {"by": "folders", "folder": folder}, folder)

    def unenforced(self, grants: Grants) -> list[str]:
        network = [] if grants.network else ["network"]
        return ["files", *network, "host_processes", "privileges"]
