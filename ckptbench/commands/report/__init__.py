"""`report`: the pages and exports of a result, which the commands that measure show too."""
