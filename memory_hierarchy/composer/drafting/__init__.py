"""The default composer, which drafts a reply from the words of the task and of the recalled runs."""
