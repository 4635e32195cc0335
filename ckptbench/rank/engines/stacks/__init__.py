"""The engines that call a training library's own save and resume."""
