"""A fleet whose rows keep coming: taking them in, scoring on them, and agreeing anew."""
