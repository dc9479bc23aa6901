"""A small count matrix, and the ways in which people save one."""

import gzip
import warnings

import anndata
import h5py
import numpy as np
import pandas as pd
from scipy import sparse

STRINGS = h5py.string_dtype()


def random_counts(cells=60, genes=40, seed=0):
    """A data frame of cells by genes, whose cells differ in depth."""
    random = np.random.default_rng(seed)
    rates = random.gamma(0.7, 3, genes) * random.uniform(0.4, 2, (cells, 1))
    barcodes = ["".join(random.choice(list("ACGT"), 14)) + "-1" for _ in range(cells)]
    names = ["nan", "NA", "NKX2-1", "AL391244.1", "AL391244.2", "HLA-A", "Gène"]
    names += [f"G{number}" for number in random.permutation(genes - len(names))]
    return pd.DataFrame(random.poisson(rates), index=barcodes, columns=names)


def ensembl_ids(frame):
    return [f"ENSG{number:011d}" for number in range(frame.shape[1])]


def h5ad(path, frame, form=sparse.csr_matrix, obs=None, var=None, **parts):
    with warnings.catch_warnings(action="ignore"):
        anndata.AnnData(
            form(frame.to_numpy()),
            obs=pd.DataFrame(obs, index=frame.index),
            var=pd.DataFrame(var, index=frame.columns),
            **parts,
        ).write_h5ad(path)
    return path


def _sparse_group(parent, name, matrix, **attributes):
    group = parent.create_group(name)
    for key in ("data", "indices", "indptr"):
        group[key] = getattr(matrix, key)
    group.attrs.update(attributes)
    return group


def _bytes(names):
    return np.array([name.encode() for name in names])


def h5ad_06(path, frame, donors=None):
    donors = pd.Categorical(donors or ["d"] * len(frame))
    with h5py.File(path, "w") as root:
        matrix = sparse.csr_matrix(frame.to_numpy())
        _sparse_group(root, "X", matrix, h5sparse_format="csr", h5sparse_shape=frame.shape)
        root["obs"] = np.rec.fromarrays([_bytes(frame.index), donors.codes], names="index,donor")
        root["var"] = np.rec.fromarrays([_bytes(frame.columns)], names="index")
        root["uns/donor_categories"] = _bytes(donors.categories)
    return path


def h5ad_07(path, frame, donors=None):
    donors = pd.Categorical(donors or ["d"] * len(frame))
    with h5py.File(path, "w") as root:
        attributes = {"encoding-type": "csc_matrix", "shape": frame.shape}
        _sparse_group(root, "X", sparse.csc_matrix(frame.to_numpy()), **attributes)
        for name, index in (("obs", frame.index), ("var", frame.columns)):
            root.create_dataset(f"{name}/names", data=list(index), dtype=STRINGS)
            root[name].attrs["_index"] = "names"
        root["obs/donor"] = donors.codes
        root.create_dataset("obs/__categories/donor", data=list(donors.categories), dtype=STRINGS)
    return path


def tenx_h5(path, frame, version, types=None, genomes=None):
    with h5py.File(path, "w") as root:
        name = "matrix" if version == 3 else "GRCh38"
        group = _sparse_group(root, name, sparse.csr_matrix(frame.to_numpy()))
        group["shape"], group["barcodes"] = frame.shape[::-1], _bytes(frame.index)
        ids, symbols = ("features/id", "features/name") if version == 3 else ("genes", "gene_names")
        group[ids], group[symbols] = _bytes(ensembl_ids(frame)), _bytes(frame.columns)
        if version == 3:
            group["features/feature_type"] = _bytes(types or ["Gene Expression"] * frame.shape[1])
            group["features/genome"] = _bytes(genomes or ["GRCh38"] * frame.shape[1])
    return path


def market(folder, frame, version, prefix="", types=None, transposed=False):
    """With the entries in no order."""
    folder.mkdir(exist_ok=True)
    values = frame.to_numpy() if transposed else frame.to_numpy().T
    entries = [f"{i + 1} {j + 1}\t{values[i, j]}" for i, j in np.argwhere(values)]
    np.random.default_rng(0).shuffle(entries)
    columns = [ensembl_ids(frame), frame.columns]
    columns += [types or ["Gene Expression"] * frame.shape[1]] if version == 3 else []
    files = {
        "matrix.mtx": [
            "%%MatrixMarket matrix coordinate integer general",
            "% a comment",
            f"{values.shape[0]} {values.shape[1]} {len(entries)}",
            *entries,
        ],
        "barcodes.tsv": frame.index,
        "features.tsv" if version == 3 else "genes.tsv": map("\t".join, zip(*columns, strict=True)),
    }
    for name, lines in files.items():
        content = "".join(f"{line}\n" for line in lines).encode()
        if version == 3:
            name, content = f"{name}.gz", gzip.compress(content)
        (folder / f"{prefix}{name}").write_bytes(content)
    return folder


def table(path, frame, before="", encoding="utf-8", **options):
    path.write_bytes((before + frame.to_csv(**options)).encode(encoding))
    return path


def gene_list(path, genes):
    path.write_text("".join(f"{gene}\n" for gene in genes))
    return path
