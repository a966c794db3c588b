"""The same jobs in `sed_scores_eval`, which needs an environment of its own with pandas<3.

peer.py REFERENCE SCORES DURATIONS JOB...   prints each job's seconds, scores in memory, as JSON
"""

import json
import sys
import time

from sed_scores_eval import collar_based, intersection_based, io, segment_based

truth = io.read_ground_truth_events(sys.argv[1])
scores = dict(io.lazy_sed_scores_loader(sys.argv[2]))
durations = io.read_audio_durations(sys.argv[3])
PSDS1 = {"dtc_threshold": 0.7, "gtc_threshold": 0.7, "alpha_st": 1}
PSDS2 = {"dtc_threshold": 0.1, "gtc_threshold": 0.1, "alpha_st": 1, "cttc_threshold": 0.3}
JOBS = {
    "psds1": lambda: intersection_based.psds(scores, truth, durations, **PSDS1),
    "psds2": lambda: intersection_based.psds(scores, truth, durations, **PSDS2, alpha_ct=0.5),
    "mpauc": lambda: segment_based.auroc(scores, truth, durations, segment_length=1, max_fpr=0.1),
    "segment_f1_optimal": lambda: segment_based.best_fscore(
        scores, truth, durations, segment_length=1
    ),
    "event_f1_optimal": lambda: collar_based.best_fscore(
        scores, truth, onset_collar=0.2, offset_collar=0.2, offset_collar_rate=0.2
    ),
    # It makes five resamples an iteration.
    "bootstrap 20": lambda: intersection_based.bootstrapped_psds(
        scores, truth, durations, **PSDS1, n_iterations=4
    ),
}
seconds = {}
for job in sys.argv[4:]:
    start = time.perf_counter()
    JOBS[job]()
    seconds[job] = time.perf_counter() - start
print(json.dumps(seconds))
