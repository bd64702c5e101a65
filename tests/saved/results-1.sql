PRAGMA application_id = 1180136036;
PRAGMA user_version = 1;
BEGIN TRANSACTION;
CREATE TABLE files (
        result TEXT NOT NULL REFERENCES results (id), name TEXT NOT NULL,
        digest TEXT NOT NULL REFERENCES texts, PRIMARY KEY (result, name));
INSERT INTO "files" VALUES('2e171b6959854b5e','task.py','3092be2d5b0e43cb7fb9');
INSERT INTO "files" VALUES('2e171b6959854b5e','candidate.cu','a03611b98af09dcf9ef9');
INSERT INTO "files" VALUES('c4b3b552d5d9404b','task.py','3092be2d5b0e43cb7fb9');
INSERT INTO "files" VALUES('c4b3b552d5d9404b','candidate.py','154dbfdafc6a12790cf0');
CREATE TABLE measurements (key TEXT PRIMARY KEY, value TEXT NOT NULL);
INSERT INTO "measurements" VALUES('["refused", "a53f40f9e22b3d7c0136", "4e5fdbf426eb5b5452d5", {"cuda": "13.0", "fusewright": "0.1.0", "python": "3.11.7", "torch": "2.11.0+cu130", "triton": "3.6.0"}]','[]');
INSERT INTO "measurements" VALUES('["bandwidth", null, "4e5fdbf426eb5b5452d5", {"cuda": "13.0", "fusewright": "0.1.0", "python": "3.11.7", "torch": "2.11.0+cu130", "triton": "3.6.0"}]','21785525965.926277');
INSERT INTO "measurements" VALUES('["eager", "a53f40f9e22b3d7c0136", "4e5fdbf426eb5b5452d5", {"cuda": "13.0", "fusewright": "0.1.0", "python": "3.11.7", "torch": "2.11.0+cu130", "triton": "3.6.0"}]','{"call": {"median": 47.52605309477076, "spread": 10.845075221127004, "mean": 53.18345764783561, "std": 15.022909458652181, "min": 40.10292920522856, "max": 87.45138937840753, "num_trials": 7}, "warm": {"median": 54.96300036611501, "spread": 8.26225004857406, "mean": 60.33587516185435, "std": 10.298889118818023, "min": 52.939999932277715, "max": 83.22600024257554, "num_trials": 8}, "cold": {"median": 94.35750007469323, "spread": 21.11875005539332, "mean": 92.73775003748597, "std": 14.55575180685232, "min": 73.52800002990989, "max": 117.21999999281252, "num_trials": 8}}');
CREATE TABLE results (
        number INTEGER PRIMARY KEY, id TEXT NOT NULL UNIQUE, task TEXT NOT NULL,
        candidate TEXT NOT NULL, fields TEXT NOT NULL);
INSERT INTO "results" VALUES(1,'2e171b6959854b5e','a53f40f9e22b3d7c0136','b90b21ff1abb7fedb326','{"task": "logsumexp", "candidate": "fusewright", "status": "correct", "message": null, "notes": [], "compiled": true, "correctness": true, "allclose": true, "precision": "full", "error": 4.316273777856672e-08, "eager_error": 3.827926640178972e-08, "largest_difference": 7.233220912894467e-06, "set_aside": 0, "failing_input": null, "random": null, "unmatched_parameters": [], "robustness": {"nan": "ok", "infinity": "ok", "strided": "ok"}, "runtime": 0.00882520499999373, "runtime_stats": {"median": 0.00882520499999373, "spread": 0.0015243374991769088, "mean": 0.008090534285786686, "std": 0.001317322426707662, "min": 0.005994089999603602, "max": 0.009327450000000681, "num_trials": 7}, "times_us": {"call": {"median": 8.82520499999373, "spread": 1.5243374991769088, "mean": 8.090534285786687, "std": 1.317322426707662, "min": 5.994089999603602, "max": 9.327450000000681, "num_trials": 7}, "warm": {"median": 11.59199996436655, "spread": 1.5335001535277115, "mean": 12.586124910285434, "std": 2.4803724842594947, "min": 10.008999652200146, "max": 18.184000055043725, "num_trials": 8}, "cold": {"median": 38.25699991466536, "spread": 8.899500016923412, "mean": 41.56674998512244, "std": 15.312690898001101, "min": 29.495000035240082, "max": 80.12100033738534, "num_trials": 8}}, "eager_runtime": 0.04752605309477076, "compile_runtime": null, "baseline_times_us": {"eager": {"call": {"median": 47.52605309477076, "spread": 10.845075221127004, "mean": 53.18345764783561, "std": 15.022909458652181, "min": 40.10292920522856, "max": 87.45138937840753, "num_trials": 7}, "warm": {"median": 54.96300036611501, "spread": 8.26225004857406, "mean": 60.33587516185435, "std": 10.298889118818023, "min": 52.939999932277715, "max": 83.22600024257554, "num_trials": 8}, "cold": {"median": 94.35750007469323, "spread": 21.11875005539332, "mean": 92.73775003748597, "std": 14.55575180685232, "min": 73.52800002990989, "max": 117.21999999281252, "num_trials": 8}}}, "speedup": 5.385263355899895, "compile_speedup": null, "roofline_share": 0.033287955490269305, "below_floor": false, "kernel_count": null, "kernel_names": [], "only_pytorch": false, "fallbacks": [], "peak_bytes": 1280, "compile_seconds": 0.008288638000067294, "id": "2e171b6959854b5e", "created": "2026-12-25T18:53:31.118+00:00", "level": null, "problem_id": null, "sample_id": 0, "settings": {}, "task_digest": "a53f40f9e22b3d7c0136", "candidate_digest": "b90b21ff1abb7fedb326", "author": "an author", "model": null, "temperature": null, "parent": null, "experiment": null, "hardware": "AMD EPYC, 2 threads", "card": "4e5fdbf426eb5b5452d5", "versions": {"python": "3.11.7", "torch": "2.11.0+cu130", "fusewright": "0.1.0", "triton": "3.6.0", "cuda": "13.0"}, "admitted": "full", "backward": false, "seed": 3037061291, "metadata": {"hardware": "AMD EPYC, 2 threads"}}');
INSERT INTO "results" VALUES(2,'c4b3b552d5d9404b','a53f40f9e22b3d7c0136','08bce447cbeb2ffaeb8a','{"task": "logsumexp", "candidate": "logsumexp_unstable.py", "status": "wrong", "message": "with inputs scaled by 128 (seed 808067593), output 0 differs from eager''s in 218 places", "notes": [], "compiled": true, "correctness": false, "allclose": true, "precision": null, "error": 2.1497224287748733e-09, "eager_error": 2.145939230843562e-09, "largest_difference": 3.047181124316012e-06, "set_aside": 0, "failing_input": {"name": "inputs scaled by 128", "seed": 808067593}, "random": null, "unmatched_parameters": [], "robustness": {}, "runtime": -1.0, "runtime_stats": {}, "times_us": {}, "eager_runtime": null, "compile_runtime": null, "baseline_times_us": {}, "speedup": null, "compile_speedup": null, "roofline_share": null, "below_floor": false, "kernel_count": null, "kernel_names": [], "only_pytorch": null, "fallbacks": null, "peak_bytes": null, "compile_seconds": 0.004933735000122397, "id": "c4b3b552d5d9404b", "created": "2026-12-25T18:53:39.363+00:00", "level": null, "problem_id": null, "sample_id": 0, "settings": {}, "task_digest": "a53f40f9e22b3d7c0136", "candidate_digest": "08bce447cbeb2ffaeb8a", "author": "an author", "model": null, "temperature": null, "parent": null, "experiment": null, "hardware": "AMD EPYC, 2 threads", "card": "4e5fdbf426eb5b5452d5", "versions": {"python": "3.11.7", "torch": "2.11.0+cu130", "fusewright": "0.1.0", "triton": "3.6.0", "cuda": "13.0"}, "admitted": "full", "backward": false, "seed": 3641212419, "metadata": {"hardware": "AMD EPYC, 2 threads", "correctness_issue": "with inputs scaled by 128 (seed 808067593), output 0 differs from eager''s in 218 places"}}');
CREATE TABLE texts (digest TEXT PRIMARY KEY, text TEXT NOT NULL);
INSERT INTO "texts" VALUES('3092be2d5b0e43cb7fb9','"""Merge R partial log-sums: (R, B, D) -> (B, D)."""

import torch
from torch import nn

R, B, D = 4, 10, 32


class Model(nn.Module):
    def forward(self, x: torch.Tensor) -> torch.Tensor:
        return torch.logsumexp(x, dim=0)


def get_inputs() -> list[torch.Tensor]:
    return [torch.randn(R, B, D)]


def get_init_inputs() -> list[int]:
    return []
');
INSERT INTO "texts" VALUES('a03611b98af09dcf9ef9','/* fw_reduce_logsumexp */
#define FW_KERNEL fw_reduce_logsumexp
#define FW_PERIOD 0
#define FW_LEVELS 1
#define FW_ALONG_ROWS 1
#define FW_KEEPS_ROW 1
#define FW_VECTOR 256
#define FW_CHUNK 7
#define FW_SPLITS 1
#define FW_TILE_ROWS 256
#define FW_TILE_COLUMNS 7
#include "cpu_prelude.h"
#define FW_T bool
#include "integer.h"
#undef FW_T
#define FW_T f32
#include "floating.h"
#undef FW_T

typedef struct fw_arguments {
    FW_LAUNCH_ARGUMENTS
    fw_stored_f32 *buffer0;
    fw_stored_f32 *buffer1;
} fw_arguments;
#define FW_STREAMS(X)
#define FW_ROWS ((fw_index)320)
#define FW_COLUMNS ((fw_index)(a->batch * 1 + 0))
#define FW_PHASES(X) X(0) X(1) X(2)
#define FW_LAST_PHASE 2
#define FW_SWEEPS 2

typedef struct {
    FW_FIELD fw_f32 v0[FW_TILE_ELEMENTS];
    FW_FIELD fw_f32 v6[FW_TILE_ROWS];
    FW_FIELD fw_f32 term0[FW_TILE_ELEMENTS];
    FW_FIELD fw_sum_f32 state0[FW_TILE_ROWS];
    FW_FIELD fw_f32 term1[FW_TILE_ELEMENTS];
    FW_FIELD fw_largest_f32 state1[FW_TILE_ROWS];
    FW_FIELD fw_f32 out0[FW_TILE_ROWS];
} fw_tile;
#define FW_REDUCERS(X) X(1, 0, fw_sum_f32) X(0, 1, fw_largest_f32)

#define FW_ROW_LOADS(X)
#define FW_ROW_DRAWS(X)
FW_INLINE fw_index offset_of_out0(const fw_arguments *a, fw_place at) { return at.row + at.lane; }
#define FW_ROW_STORES(X) X(2, out0, f32, buffer1, 0)
FW_INLINE void fw_map_row(int phase, const fw_arguments *a, fw_tile *tile, fw_place at) {
    if (phase == 1) {
        const fw_f32 v1 = fw_largest_f32_value(tile->state1[at.r]);
        const fw_f32 v2 = fabsf(v1);
        const fw_bool v4 = v2 == ((fw_f32)FW_INFINITY);
        const fw_f32 v6 = v4 ? ((fw_f32)0.0000000000000000) : v1;
        tile->v6[at.r] = v6;
    }
    if (phase == 2) {
        const fw_f32 v9 = fw_sum_f32_value(tile->state0[at.r]);
        const fw_f32 v10 = FW_MATH(logf)(v9);
        const fw_f32 v11 = v10 + tile->v6[at.r];
        tile->out0[at.r] = v11;
    }
}

#define FW_ELEMENT_LOADS(X)
#define FW_ELEMENT_DRAWS(X)
#define FW_ELEMENT_STORES(X)
FW_INLINE void fw_map_element(int phase, const fw_arguments *a, fw_tile *tile, fw_place at) {
    if (phase == 0) {
        const fw_f32 v0 = fw_widen_f32(a->buffer0[at.column * 320 + at.row + at.lane]);
        tile->v0[at.e] = v0;
        tile->term1[at.e] = v0;
    }
    if (phase == 1) {
        const fw_f32 v7 = tile->v0[at.e] - tile->v6[at.r];
        const fw_f32 v8 = fw_exp_f32(v7);
        tile->term0[at.e] = v8;
    }
}

#define FW_PREFETCHES(X)
#include "cpu_map_reduce.h"
');
INSERT INTO "texts" VALUES('154dbfdafc6a12790cf0','"""A wrong candidate for tasks/logsumexp.py, which KernelBench''s allclose passes."""

from torch import nn


class ModelNew(nn.Module):
    def forward(self, x):
        return x.exp().sum(0).log()
');
CREATE INDEX results_by_entry ON results (task, candidate);
COMMIT;
