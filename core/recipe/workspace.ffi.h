/* For the specs, since a GPU's free memory also moves with other programs. */

/* The working memory of the last batch that any recipe ran. */
size_t vea_last_workspace_bytes(void);
