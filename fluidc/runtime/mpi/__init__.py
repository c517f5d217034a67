"""The processes of a job, and the arrays that they exchange."""
