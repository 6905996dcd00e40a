"""Works out what exactly an attempt runs, from the task, the job's pin and the operator's settings."""
