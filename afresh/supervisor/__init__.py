"""The process that feeds the buffer, drives the learner and restarts what fails."""
