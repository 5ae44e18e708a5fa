"""HTML pages: a report about stored runs, and the live page of a served job."""
