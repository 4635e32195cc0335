"""One model of the user's job, under both `record` and `drill`.

The probe's events are the history. One set of rules turns that into attempts, steps, checkpoints,
exports and resumes. A recording's findings and a drill's verdicts are pure functions of those.
"""
