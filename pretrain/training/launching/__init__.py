"""From a launcher's processes to a process group, and how a job is stopped and requeued."""
