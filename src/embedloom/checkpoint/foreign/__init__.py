"""Tables to and from the checkpoints of EasyRec and mxRec, behind `embedloom checkpoint`."""

from embedloom.checkpoint.foreign.easyrec import read_easyrec
from embedloom.checkpoint.foreign.easyrec_export import export_easyrec
from embedloom.checkpoint.foreign.importing import write_checkpoint
from embedloom.checkpoint.foreign.mxrec import read_mxrec
from embedloom.checkpoint.foreign.mxrec_export import export_mxrec

__all__ = ["export_easyrec", "export_mxrec", "read_easyrec", "read_mxrec", "write_checkpoint"]
