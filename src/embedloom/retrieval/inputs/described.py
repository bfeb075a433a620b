# forwarding  # ruff: noqa: F401
from embedloom.retrieval.inputs.features import NO_COLUMNS, refuse_duplicates
from embedloom.retrieval.inputs.features import _id_column as id_column
from embedloom.retrieval.inputs.features import feature_values as plain_values
from embedloom.retrieval.inputs.features import read_feature_table as read_described
