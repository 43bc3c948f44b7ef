"""Images as people have them: files and URLs. Pillow is imported only with these modules."""
