"""From a request to the prompt ids and limits of a job."""
