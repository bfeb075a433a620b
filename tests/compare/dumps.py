"""Writes mxRec's precision dumps from their documented layout, with none of our code."""

import json
import struct

import numpy as np

TABLES, DIM, RANKS = ("item", "item_cate"), 4, 2
STEPS = (1, 2, 10)


def op_names(table, growing):
    """A list of (type, name) for the lookup, and one for the update."""
    if growing:
        update = f"LazyAdamByAddress_0/update_{table}//{table}_lookup/EmbeddingUpdateByAddress"
        lookup = f"{table}//{table}_lookup/EmbeddingLookupByAddress"
        return [("EmbeddingLookupByAddress", lookup)], [("EmbeddingUpdateByAddress", update)]
    updates = [f"LazyAdam_0/update_{table}/ScatterNdAdd{end}" for end in ("_2", "", "_1")]
    lookup = f"{table}//{table}_lookup/gather_for_id_offsets"
    return [("GatherV2", lookup)], [("ScatterNdAdd", name) for name in updates]


def values(*seed, width=DIM):
    return np.random.default_rng(seed).standard_normal((6, width), np.float32)


def op_folder(root, step, rank, older=False):
    ops = root / ("03dump_op" if older else "04dump_op")
    return ops / f"20260101120000/{rank}/ge_default_20260101120001_31/5/{step - 1}/dump_op_np"


def write_table(folder, keys, rows):
    for part, array, shape in [
        ("key", keys, (len(keys), 8)),
        ("embedding", rows, (*rows.shape, 4)),
        ("LazyAdam_momentum", rows / 2, (*rows.shape, 4)),
    ]:
        (folder / part).mkdir(parents=True, exist_ok=True)
        (folder / part / "slice.data").write_bytes(array.tobytes())
        (folder / part / "slice.attribute").write_bytes(struct.pack(f"<{len(shape)}q", *shape))


def write_ops(folder, step, rank, growing):
    folder.mkdir(parents=True)
    for number, table in enumerate(TABLES):
        lookups, updates = op_names(table, growing)
        update = values(step, rank, number, 1, width=3 * DIM)
        arrays = [values(step, rank, number), *np.hsplit(update, len(updates))]
        slots = ["output.0", *["input.1" if growing else "input.2"] * len(updates)]
        for (kind, name), slot, array in zip(lookups + updates, slots, arrays, strict=True):
            stem = f"{kind}.{name.replace('/', '_')}.7.12.1700000000"
            np.save(folder / f"{stem}.{slot}.npy", array)
            np.save(folder / f"{stem}.input.0.npy", np.random.default_rng().random(3))


def write_dump(root, growing=False, older=False, ranks=RANKS, steps=STEPS):
    titles = ("emb_look_ops", "emb_update_ops") if older else ("lookup_table", "update_grad")
    ops = {
        table: {
            title: [name for _, name in listed]
            for title, listed in zip(titles, op_names(table, growing), strict=True)
        }
        for table in TABLES
    }
    config = {"precision_dump_step": steps, "global_rank_size": ranks, "use_dynamic": growing}
    for folder in "01dump_dataset", "03dump_loss":
        (root / folder).mkdir(parents=True)
    info = {"task_config": config, "dump_op_info": {"table_list": TABLES}, "dump_emb_op_info": ops}
    (root / "dump_info.json").write_text(json.dumps(info))
    for rank in range(ranks):
        losses = {step: 1 / step + rank for step in steps}
        (root / f"03dump_loss/{rank}_rank_loss.json").write_text(json.dumps(losses))
        for step in steps:
            batch = root / f"01dump_dataset/data_rank_{rank}_batch_{step}"
            np.save(f"{batch}_item_ids.npy", np.arange(6) + step + rank)
            np.save(f"{batch}_city.npy", np.array([b"Lyon", b"Oslo"]))
            write_ops(op_folder(root, step, rank, older), step, rank, growing)
    for step in steps:
        for number, table in enumerate(TABLES):
            order = np.arange(6)[:: -1 if growing else 1]
            folder = root / f"02dump_model/sparse-model-{step}/{table}"
            write_table(folder, order - 2, values(step, number)[order])
    return root
