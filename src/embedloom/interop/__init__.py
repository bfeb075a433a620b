"""Readers and writers of other systems' files: EasyRec, mxRec, TorchEasyRec and Ascend dumps."""
