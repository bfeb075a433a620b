# forwarding  # ruff: noqa: F401
from embedloom.data.columns import Columns
from embedloom.retrieval.inputs.table import InputTable as Files
from embedloom.retrieval.inputs.table import keys_of, list_keys
from embedloom.retrieval.inputs.table import original_ids as own_ids

Files.whole, Files.first_reader = Files.read_all, property(lambda self: self)
Columns.list_keys = list_keys
Columns.required_keys = lambda self, name: self.single_keys(name, required=True)
