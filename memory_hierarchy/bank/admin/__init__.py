"""Operations on a whole bank's files. They need no Ray, Redis or model, and only `local` needs FAISS."""

from .copies import backup, copy_bank, restore, verify_backup
from .exchange import check_export, export_bank, import_bank
from .rebuilding import reembed, reshard
from .staging import recover_bank

__all__ = [
    "backup",
    "check_export",
    "copy_bank",
    "export_bank",
    "import_bank",
    "recover_bank",
    "reembed",
    "reshard",
    "restore",
    "verify_backup",
]
